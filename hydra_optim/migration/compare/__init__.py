"""`compare`: playing both optimizers through the run, and finding and explaining differences."""
