"""Replay schedules in SimGrid: JSON cases on stdin, their times on stdout. Runs under the system's Python."""

import json
import sys

import simgrid

# Plain fluid sharing, without the corrections that imitate TCP.
OPTIONS = ["network/model:CM02", "network/crosstraffic:0", "network/TCP-gamma:0", "network/weight-S:0"]


def run_rank(name, rank, case, ends):
    for step in sorted({row[0] for row in case["messages"]}):
        requests, combined = [], 0
        for number, (when, source, target, combines) in enumerate(case["messages"]):
            if when == step and source == rank:
                requests.append(simgrid.Mailbox.by_name(f"{name}/{number}").put_async(number, case["size"]))
            if when == step and target == rank:
                request, payload = simgrid.Mailbox.by_name(f"{name}/{number}").get_async()
                requests.append(request)
                payloads.append(payload)
                combined += combines
        for request in requests:
            request.wait()
        simgrid.this_actor.execute(combined * case["size"] * case["arithmetic"])
    ends.append(simgrid.Engine.clock)


payloads = []  # SimGrid writes into these, so they must outlive their messages
engine = simgrid.Engine(["replay", "--log=root.thres:error", *(f"--cfg={option}" for option in OPTIONS)])
cases, zone, hosts = json.load(sys.stdin), simgrid.NetZone.create_full_zone("all"), {}
for name, case in cases.items():
    links = {}
    for rank in range(case["ranks"]):
        hosts[name, rank] = zone.create_host(f"{name}/{rank}", 1.0).seal()
    for source, target, link, bandwidth, latency in case["routes"]:
        if link not in links:
            links[link] = zone.create_link(f"{name}/{link}", bandwidth).set_latency(latency).seal()
        ends = hosts[name, source].netpoint, hosts[name, target].netpoint
        zone.add_route(*ends, None, None, [simgrid.LinkInRoute(links[link])], False)
zone.seal()
finishes = {name: [] for name in cases}
for (name, rank), host in hosts.items():
    simgrid.Actor.create(f"{name}/{rank}", host, run_rank, name, rank, cases[name], finishes[name])
engine.run()
print(json.dumps({name: max(ends) for name, ends in finishes.items()}))
