"""Using a finished model: predicting, exporting, and scoring or adapting it at a new site."""
