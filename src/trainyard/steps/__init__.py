"""The steps, one module each: fields, execution, pipeline hooks and result summary. `registry` lists them."""
