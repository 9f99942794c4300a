"""A model's state across ranks: where parameters live, and updating them."""
