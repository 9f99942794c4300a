"""The `meshwright` command."""
