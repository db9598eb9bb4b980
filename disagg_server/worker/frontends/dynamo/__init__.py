"""The frontend for NVIDIA Dynamo, whose frontend does the templating and the text."""
