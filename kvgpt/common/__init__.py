"""What every part uses: errors, files, the terminal, and the machine."""
