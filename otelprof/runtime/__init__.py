"""What runs in the job: starting and stopping, its session, and the marks that users set."""
