"""`longrein view`: a page that reads run folders, also while they are written. It changes nothing in them."""
