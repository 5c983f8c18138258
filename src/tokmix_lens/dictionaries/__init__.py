"""What every dictionary of codes can do, whichever way it was trained."""
