"""The request table: `routes`, `content` and `options` list the fields, in terms of `rules`."""
