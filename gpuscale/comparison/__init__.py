"""What each scaler does to each column of a data set, as a table and as a picture."""
