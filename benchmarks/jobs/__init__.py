"""Job files for `mr run`. The peers import their mappers and reducers from here too."""
