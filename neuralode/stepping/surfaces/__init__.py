"""Events and switches: finding where a step crosses one, and what that does to derivatives."""
