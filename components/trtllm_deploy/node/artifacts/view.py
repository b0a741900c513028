from .container_view import volumes as volumes
from .container_view import write as write
