"""What a run achieved, as report.html and as a summary for the terminal. No torch, no Flower."""
