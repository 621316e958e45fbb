"""Vector code for any CPU, written in Python and compiled by LLVM. It knows nothing of any model."""
