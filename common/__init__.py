"""What every layer needs: errors, files that survive a crash, and programs that die with their parent."""
