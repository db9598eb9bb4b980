"""Chooses a request's model and revision, before routing chooses its workers.

A `ModelTable` has a `Model` for each model, which has a `ModelPool` for each revision. A request
stays inside one `ModelPool`, so no hand-off or resumed stream can cross models or revisions.
"""
