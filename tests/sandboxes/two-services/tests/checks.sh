test_the_motto_is_saved() { [[ $(</app/motto) == "Slow is smooth." ]]; }
test_the_library_logged_it_in_the_shared_folder() { grep -q url:/motto /logs/library; }
test_the_library_answers_to_its_containers_name() { : >"/dev/tcp/$LIBRARY/8000"; }
test_the_image_and_the_variables_arrived() { [[ $(</etc/greeting) == hello && $PRICE == '$5' ]]; }
