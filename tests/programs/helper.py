VOCABULARY = []
SETTINGS = PLAIN = None


def lookup():
    return VOCABULARY[0]


def _memory():
    value = None

    def remember(new):
        nonlocal value
        value = new

    return remember, lambda: value


remember, recall = _memory()
