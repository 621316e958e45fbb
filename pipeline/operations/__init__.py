"""What an operator does round a run: check, price, submit and watch it."""
