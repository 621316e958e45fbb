"""`parcels`: a class for each parcel, and a check of what was declared."""
