"""The one loop: list inputs, drive an executor, publish, clean up."""
