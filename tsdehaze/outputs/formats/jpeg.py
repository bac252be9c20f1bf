"""A JPEG file with a world file."""

from tsdehaze.outputs.image_file import plan_image_file

plan = plan_image_file
