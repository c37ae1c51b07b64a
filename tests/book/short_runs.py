"""Code for a kernel, so that repeating a cell does not repeat its training."""


def _remember_training():
    import copy

    from normlib import lab

    train, finished = lab.Experiment.train, {}

    def remembered(experiment, *arguments, **options):
        key = repr((experiment.name, arguments, options))
        if key not in finished:
            finished[key] = train(experiment, *arguments, **options)
        return copy.deepcopy(finished[key])

    lab.Experiment.train = remembered
