"""What every other package needs: errors, names, seeds, files and the terminal."""
