import torch


class CountingBackend:
    """For torch.compile. It runs each graph as it is, and counts the graphs and their runs."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        def run(*arguments):
            self.runs += 1
            return graph(*arguments)

        self.graphs += 1
        return run
