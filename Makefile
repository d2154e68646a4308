# Composer pins a torch older than paraminit's minimum, so it gets an environment of its own, and
# paraminit is imported from the checkout.
.PHONY: test-composer
test-composer: .venv-composer/ready
	.venv-composer/bin/python -c "import composer"
	.venv-composer/bin/python -m pytest tests/integrations/test_composer.py

.venv-composer/ready:
	python3 -m venv .venv-composer
	.venv-composer/bin/pip install composer==0.32.1 hypothesis pytest
	touch $@
