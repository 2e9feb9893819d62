"""Two classifiers trained on disjoint sets agree about as often as either is right."""

from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from examples.experiment import Experiment, panels
from examples.training import interpolating, predictions
from gengap_fast import agreement


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        data="fashion-mnist",
        pool=2,
        size=5000,
        model="mlp",
        width=256,
        epochs=300,
        batch_size=100,
    )
    others = {
        "RBF SVM, C = 1000": SVC(C=1000),
        "RBF SVM, C = 1": SVC(C=1),
        "tree": DecisionTreeClassifier(random_state=0),
    }

    def classifier(name, train):
        if name == "network":
            model = interpolating(experiment.options, train)
            return lambda x: predictions(model, x).cpu().numpy()
        fitted = others[name].fit(train[0].flatten(1).cpu(), train[1].cpu())
        return lambda x: fitted.predict(x.flatten(1).cpu())

    figure, ax = panels(1)
    for seed in experiment.seeds():
        first, second, (x, y) = experiment.data(seed, sets=2)
        for index, name in enumerate(["network", *others]):
            predict = classifier(name, first)
            predicted, fitted = predict(x), predict(first[0]) == first[1].cpu().numpy()
            found = agreement(predicted, classifier(name, second)(x), y)
            values = {
                "agreement": found.agreement,
                "accuracy": found.accuracy,
                "difference": found.agreement - found.accuracy,
                "training accuracy": fitted.mean(),
            }
            experiment.record(name, values)
            ax.plot(found.accuracy, found.agreement, f"C{index}o", label=None if seed else name)
    ax.axline((0.8, 0.8), slope=1, color="grey", linestyle=":")
    ax.set(xlabel="test accuracy", ylabel="agreement")
    ax.legend(fontsize=8)
    return experiment.finish("agreement", figure)


if __name__ == "__main__":
    main()
