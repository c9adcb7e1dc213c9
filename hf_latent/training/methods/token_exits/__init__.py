"""Token exits: the terms that train the gates and their maps, beside any method and on the branches that it runs."""
