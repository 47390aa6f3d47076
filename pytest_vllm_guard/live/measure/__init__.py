"""Records a live server's answers, its speed and the shape of its replies."""
