"""A dataset for the built-in task whose loader workers ask two services for some of the labels."""

from client import ask

from orchestrate.reference.data import digits


class Digits:
    def __init__(self, train, shift, services):
        self.images = digits(train, shift)
        self.services = list(services)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        if index % 20 < len(self.services):
            label = (label + len(ask(self.services[index % 20])["argv"]) - 1) % 10  # Each has one argument.
        return image, label
