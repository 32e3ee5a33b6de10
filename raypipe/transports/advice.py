"""The likely cause of a link that hangs or fails when it is opened, and the settings to try."""

from raypipe.messages import first_line

NCCL_CAUSE_HEADING = "Last error:"


def summarize_link_error(message: str) -> str:
    """Return a library's error in one line. NCCL's begins with a place in torch's source, and ends with the cause."""
    before, _, cause = message.partition(NCCL_CAUSE_HEADING)
    if cause.strip():
        return f"NCCL's last error: {first_line(cause)}."
    for line in before.splitlines():
        if line.startswith("nccl"):  # such as "ncclSystemError: System call ... failed"
            return f"{first_line(line)}."
    return f"{first_line(message)}."


def advise_on_link(transport: str, problem: str, is_within_node: bool) -> str:
    """Return the likely cause and the fix. `problem` holds the library's error, if there was one."""
    if transport == "nccl":
        return _advise_on_nccl(problem.lower(), is_within_node)
    if transport == "ray":
        return "Ray's object store may be full, or a firewall may close its workers' ports. Allow those between nodes."
    if is_within_node:
        return "gloo may be using the wrong network interface. On a cluster, start Ray with GLOO_SOCKET_IFNAME set."
    return (
        "gloo may be using the wrong network interface, or a firewall may close its ports. Start Ray on each node with "
        "GLOO_SOCKET_IFNAME set to the interface that joins the nodes, and allow all TCP ports between them."
    )


def _advise_on_nccl(problem: str, is_within_node: bool) -> str:
    if "peer access" in problem:
        return (
            "These GPUs can't reach each other's memory, which older drivers don't tell NCCL. "
            "Set NCCL_P2P_DISABLE=1 in the environment, or update the driver."
        )
    if "/dev/shm" in problem or "shared memory" in problem:
        return (
            "/dev/shm is probably too small, as it is by default in a container. Give it 1 GB or more "
            "(docker run --shm-size=1g), or set NCCL_SHM_DISABLE=1 in the environment."
        )
    if "out of memory" in problem:
        return "A GPU has no room for NCCL's buffers. End the other programs on it."
    if "duplicate gpu" in problem:
        return "NCCL takes the two stages to be on one GPU. Give each a GPU of its own."
    if "driver version" in problem:
        return "The driver is probably too old for this build of NCCL. Update it."
    if is_within_node:
        return (
            "Transfers between the GPUs of one machine usually fail because ACS or the IOMMU is on. Set "
            "NCCL_P2P_DISABLE=1 in the environment. On a cluster's node, also try NCCL_SOCKET_IFNAME."
        )
    return (
        "NCCL probably chose a wrong network interface, or a firewall closes its ports. In the environment, set "
        "NCCL_SOCKET_IFNAME to the interface that joins the nodes, or else NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1."
    )
