"""Where rows live, and how one pass over all of them is made."""
