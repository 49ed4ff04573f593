"""Tables, plots and the summary of a sweep, made from stored files. Nothing here loads torch."""
