extends: capsules
title: Matrix capsules, as set up for smallNORB
# The model crops the central 32 of 48 pixels, so a shift of up to 8 pixels is a random crop that excludes the padding.
crop: 2/3
augment: {pad: 8, flip: none, offset: 2, gain: 0.5}
