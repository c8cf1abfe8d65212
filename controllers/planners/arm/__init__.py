"""Motion planners for the arm: inverse kinematics and RRT-Connect."""
