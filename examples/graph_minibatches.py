"""Classify the nodes of a graph in minibatches, with sampled neighbours.

    python examples/graph_minibatches.py

`sl.tensors` deals the training nodes, and a `map` samples their neighbours. The `map` is seeded for each batch, so a
resumed run samples the same ones. A node's own features say little about its class; its neighbours' say the rest.
"""

import argparse
from typing import NamedTuple

import torch
from torch import nn

import shardline as sl

CLASSES, WIDTH = 4, 16


class Graph(NamedTuple):
    """The neighbours of node n are `targets[starts[n] : starts[n + 1]]`."""

    starts: torch.Tensor
    targets: torch.Tensor
    features: torch.Tensor
    labels: torch.Tensor


def make_graph(nodes):
    """Four edges in five stay within a class."""
    labels, degrees = torch.arange(nodes) % CLASSES, torch.randint(10, 40, (nodes,))
    classes = labels.repeat_interleave(degrees)
    classes = torch.where(torch.rand(len(classes)) < 0.8, classes, torch.randint_like(classes, CLASSES))
    targets = torch.randint_like(classes, nodes // CLASSES) * CLASSES + classes
    features = torch.randn(nodes, WIDTH) + nn.functional.one_hot(labels, WIDTH)
    return Graph(nn.functional.pad(degrees.cumsum(0), (1, 0)), targets, features, labels)


def make_batches(graph, ids, batch_size, fanout, shuffle):
    def with_neighbours(nodes):
        first, degrees = graph.starts[nodes, None], (graph.starts[nodes + 1] - graph.starts[nodes])[:, None]
        neighbours = graph.targets[first + torch.randint(1 << 31, (len(nodes), fanout)) % degrees]
        return torch.cat([graph.features[nodes], graph.features[neighbours].mean(1)], 1), graph.labels[nodes]

    return sl.tensors(ids, batch_size, shuffle=shuffle, seed=0).map(with_neighbours)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--fanout", type=int, default=15)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    graph = make_graph(args.nodes)
    train_ids, test_ids = torch.randperm(args.nodes).tensor_split([args.nodes * 4 // 5])
    train = make_batches(graph, train_ids, args.batch_size, args.fanout, shuffle=True)
    test = make_batches(graph, test_ids, args.batch_size, args.fanout, shuffle=False)
    model = nn.Sequential(nn.Linear(2 * WIDTH, 32), nn.ReLU(), nn.Linear(32, CLASSES))
    optimizer, accuracies = torch.optim.Adam(model.parameters(), 0.01), []
    for epoch in range(args.epochs):
        for features, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
        with torch.no_grad():
            right = sum(int((model(features).argmax(1) == labels).sum()) for features, labels in test)
        accuracies.append(right / len(test_ids))
        print(f"epoch {epoch}: {accuracies[-1]:.1%} of {len(test_ids):,} held-out nodes right")
    return accuracies


if __name__ == "__main__":
    main()
