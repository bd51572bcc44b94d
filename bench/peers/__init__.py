"""What a competent user would write without gpuscale, with the same parameters."""
