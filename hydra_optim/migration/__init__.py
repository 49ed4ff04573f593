"""Moving from another builder: importing its config, and comparing its optimizer with ours."""
