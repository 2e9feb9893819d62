"""Callbacks for trainers. Each needs the extra of its name."""
