"""Steps for `ModelCollection` in which the student's token-level loss is one of several losses."""

import torch
import torch.nn.functional as F

from tests.support.tracing import PAD, compute_ce


def compute_student_loss(models, x, y):
    return compute_ce(models.student(x), y, ignore_index=PAD)


def compute_distillation_loss(models, x, y):
    logits = models.student(x)
    with torch.no_grad():
        compute_ce(logits, y, ignore_index=PAD)
    return F.mse_loss(logits, models.teacher(x))


def compute_contrastive_loss(vectors, target):
    return compute_ce(vectors @ vectors.T, target)


MIXED_LOSSES = {
    "contrastive": lambda models, x, y: (
        compute_student_loss(models, x, y) + compute_contrastive_loss(models.student(x).mean(1), torch.arange(len(x)))
    ),
    "contrastive, labels from a list": lambda models, x, y: (
        compute_student_loss(models, x, y) + compute_contrastive_loss(models.student(x)[:, 0], torch.tensor(range(40)))
    ),
    "sampled softmax": lambda models, x, y: (
        compute_ce(models.student(x), torch.zeros_like(y)) + compute_student_loss(models, x, y)
    ),
    "classifier with more classes": lambda models, x, y: (
        compute_ce(models.wide(models.student(x).mean(1)), x[:, 0] * 4) + compute_student_loss(models, x, y)
    ),
    "classifier with vocab_size classes": lambda models, x, y: (
        compute_student_loss(models, x, y) + compute_ce(models.student(x).mean(1), torch.tensor([3] * 40))
    ),
    "loss inside the teacher": lambda models, x, y: models.teacher(x, labels=y)[1] + compute_student_loss(models, x, y),
    "teacher logits": lambda models, x, y: (
        compute_ce(models.teacher(x).float() / 2, y, ignore_index=PAD) + compute_student_loss(models, x, y)
    ),
    "teacher logits, classes on dim 1": lambda models, x, y: (
        F.cross_entropy(models.teacher(x).mT, y) + compute_student_loss(models, x, y)
    ),
    "computed under no_grad": compute_distillation_loss,
    "computed twice": lambda models, x, y: (
        compute_student_loss(models, x, y) + compute_ce(models.student(x), y, ignore_index=PAD, label_smoothing=0.1)
    ),
    "soft targets": lambda models, x, y: (
        compute_student_loss(models, x, y) + F.cross_entropy(models.student(x)[0], models.teacher(x)[0].softmax(-1))
    ),
    "chunks in and out of a submodule": lambda models, x, y: (
        models.student(x[:9], y[:9])[1] + compute_student_loss(models, x[9:], y[9:])
    ),
}
