"""How early in the season a class can be called: the score of a quick forest on the first months alone."""

import numpy as np

from prestomap.models import gaps
from prestomap.models.card import Scores
from prestomap.models.heads.estimators import Examples, Scaler
from prestomap.models.heads.features import sample_features
from prestomap.models.heads.forest import Forest
from prestomap.models.heads.out_of_fold import Fit
from prestomap.models.heads.scores import scores
from prestomap.models.heads.threads import side_by_side
from prestomap.models.series import Samples, series_of

# A shorter period is no season.
FEWEST_MONTHS = 4
_MOST_SAMPLES = 2000
_FOLDS = 3
_TREES = 24


def scores_by_month(fit: Fit, samples: Samples, seed: int) -> tuple[Scores, ...]:
    """With the first month, with the first two, and so on. Blocks are held out as in the fit, in fewer folds."""
    training = fit.training
    rows = np.random.default_rng(0).permutation(training.validated_rows())[:_MOST_SAMPLES]
    chosen = samples[rows]
    folds = fit.folds[rows] % _FOLDS
    is_scored = training.scorable()[rows]
    targets = training.targets[rows]
    weights = training.land_weights(rows[is_scored])

    def scores_after(months: int) -> Scores:
        so_far = gaps.keep_only(chosen, np.ones((len(gaps.INPUTS), months, 1), bool))
        features = sample_features(so_far)
        examples = Examples(training.task, Scaler.of(features)(features), targets, training.weights()[rows])
        outputs = np.zeros_like(targets)
        for fold in np.unique(folds):
            forest = Forest.fit(examples.take(folds != fold), _TREES, seed)
            outputs[folds == fold] = forest.predict(examples.features[folds == fold], training.task)
        month_scores = scores(training.task, outputs[is_scored], targets[is_scored], training.classes, weights)
        return month_scores.replace(confusion=None)

    return tuple(side_by_side(scores_after, range(1, series_of(samples).values.shape[1] + 1)))
