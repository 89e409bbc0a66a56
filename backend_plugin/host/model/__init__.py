"""Loads the target model and any drafter, and calls them."""
