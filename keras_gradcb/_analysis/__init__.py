"""What looks at a model without training it. All of it rests on `dry_run`."""
