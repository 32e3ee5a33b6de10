"""Running the stages as Ray actors: the cluster, one actor for each stage, and their supervision.

Read `launcher.py` first. It joins or starts a cluster (`cluster.py`, `embedded.py`), decides what each stage gets
(`resources.py`) and reserves that (`reservation.py`). A call from the driver to a stage then takes this path:

    driver:  RemotePipeline -> StageSupervisor -> StageClient (rpc.py)
    worker:  StageActor -> StageHost -> Stage

Under Ray Train, its workers take the place of the actors (`train_workers.py`, `rpc_relay.py`).
"""
