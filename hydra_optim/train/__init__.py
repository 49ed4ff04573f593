"""The applications: training, and explaining what training would do."""
