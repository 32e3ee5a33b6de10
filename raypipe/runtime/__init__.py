"""Ray: the cluster, a placement group with an actor per stage, and watching over them."""
