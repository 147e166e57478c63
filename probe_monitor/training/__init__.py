"""From labelled episodes to a calibrated, evaluated probe file."""
