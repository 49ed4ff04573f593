"""Opens what earlier releases stored. All other code sees today's formats only. Importing this loads no torch."""
