"""An asynchronous loop, written in several ways, with a fleet and a client for it."""

UNEVEN = """
    [[device]]
    name = "phone"
    count = 6
    compute = "1s"
    compute_spread = 1
    latency = "80ms"
    jitter = "30ms"
    availability = 0.8
    dropout = 0.1
"""
# The host's time for a call has nothing to do with its simulated time.
ERRATIC = """
    time.sleep(random.SystemRandom().random() / 200)
    memory = context.state.setdefault("calls", MetricRecord({"count": 0}))
    memory["count"] += 1
    weights = weights / memory["count"] + np.random.rand()
    metrics["num-examples"] = random.randint(1, 3)
"""
STEPS = """
    weights, seen = np.zeros(3), []

    def message_for(node):
        content = {"arrays": model(weights), "config": ConfigRecord({"server-round": 1})}
        return Message(RecordDict(content), node, "train")

    def apply(reply):
        nonlocal weights
        seen.append(reply.metadata.src_node_id - 10**9 if reply.has_content() else None)
        if reply.has_content():
            weights = 0.7 * weights + 0.3 * reply.content["arrays"]["w"].numpy()
            context.state["parameters"] = model(weights)
"""
POLLING = f"""{STEPS}
    ids = {{grid.push_messages([message_for(node)])[0] for node in grid.get_node_ids()}}
    while len(seen) < 40:
        for reply in %s:
            ids.remove(reply.metadata.reply_to_message_id)
            apply(reply)
            ids.update(grid.push_messages([message_for(reply.metadata.src_node_id)]))
        %s
    note("seen", seen)
"""
THREADS = f"""{STEPS}
    def serve(node):
        message = first[node]
        while len(seen) < 40:
            apply(*grid.send_and_receive([message]))
            message = message_for(node)

    first = {{node: message_for(node) for node in grid.get_node_ids()}}
    threads = [threading.Thread(target=serve, args=[node]) for node in first]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    note("seen", seen)
"""
LOOPS = {
    "spinning": POLLING % ("grid.pull_messages(ids)", "pass"),
    "sleeping": POLLING % ("grid.pull_messages(ids)", "time.sleep(0.001)"),
    "reading the time": POLLING % ("grid.pull_messages(ids)", "time.time()"),
    "id by id": POLLING % ("(r for i in sorted(ids) for r in grid.pull_messages([i]))", "pass"),
    "threads": THREADS,
}
