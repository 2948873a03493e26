"""A model server on another machine, which is attested before it gets a prompt."""
