"""How close synthetic images are to real ones, and whether they copy them."""
