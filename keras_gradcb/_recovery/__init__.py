"""What `GradientRecovery` decides and keeps, and what `GradientBackupAndRestore` stores."""
