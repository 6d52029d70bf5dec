"""The one loop that trains generators, labellers and robust classifiers, and what feeds it."""
