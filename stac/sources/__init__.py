"""What each kind of source needs: from an item to a scene, and from scenes to pixels."""
